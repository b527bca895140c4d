name: repotool
description: Keep a broken, wrong or slow change to a Triton model repository from being merged.
branding:
  icon: check-circle
  color: green

inputs:
  repository:
    description: The model repository, as a path or an s3://, gs:// or as:// URL.
    default: models
  command:
    description: One of gate, validate, golden check and drill.
    default: gate
  baseline:
    description: >-
      For gate: a git revision, folder or URL to compare speed with.
      "auto" is a pull request's base, and "none" leaves it to repotool.toml.
    default: auto
  arguments:
    description: More flags for the command, quoted as in a shell. Nothing in them is expanded.
    default: ""
  allow-inconclusive:
    description: Let the step succeed, with a warning, when the runner was too noisy for a verdict.
    default: "false"
  extras:
    description: The extras of repotool to install, such as "torch,s3".
    default: ""
  requirements:
    description: A requirements file, with the packages that your Python models import.
    default: ""
  python-version:
    description: The Python that runs repotool and your Python models.
    default: "3.12"

outputs:
  status:
    description: passed, failed, inconclusive, or error if the command could not run.
    value: ${{ steps.run.outputs.status }}
  reports:
    description: A folder with junit.xml, report.json and summary.md; for validate, with validate.sarif.
    value: ${{ steps.run.outputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # Inputs reach the scripts as variables, so that none is ever read as code.
    - name: Install repotool
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/repotool"
        "$RUNNER_TEMP/repotool/bin/python" -P -m pip install --quiet \
          "$(cd "$GITHUB_ACTION_PATH" && pwd)${EXTRAS:+[$EXTRAS]}" ${REQUIREMENTS:+--requirement "$REQUIREMENTS"}

    - id: run
      name: Run repotool
      shell: bash
      env:
        REPOSITORY: ${{ inputs.repository }}
        COMMAND: ${{ inputs.command }}
        BASELINE: ${{ inputs.baseline }}
        BASE_COMMIT: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        ARGUMENTS: ${{ inputs.arguments }}
        ALLOW_INCONCLUSIVE: ${{ inputs.allow-inconclusive }}
      run: exec "$RUNNER_TEMP/repotool/bin/python" -P "$GITHUB_ACTION_PATH/action/run.py"
