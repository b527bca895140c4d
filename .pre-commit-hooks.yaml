- id: repotool-validate
  name: repotool validate
  description: Report what Triton would refuse to load. Give the repository's path in `args`.
  language: python
  entry: repotool validate
  args: [model_repository]
  # A change to one model can break an ensemble in another folder, and a deleted file is not passed to a hook.
  pass_filenames: false
  always_run: true
