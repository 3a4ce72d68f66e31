name: Install trainmatrix
description: Put this checkout's trainmatrix on PATH for the rest of the job.

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v10.0.1
      with:
        enable-cache: false
    - shell: bash
      run: bash "$GITHUB_ACTION_PATH/install.sh"
