"""From a repository and its analysis to the files that run it on Triton."""
