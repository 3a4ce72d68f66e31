name: trainmatrix
description: Run the training matrix, write the step summary, annotate failures and upload the report.

inputs:
  pattern:
    description: Cells to run, separated by spaces. Empty means all.
    default: ""
  suites:
    description: A suite, or a folder of suites, in your checkout. Empty means the built-in ones.
    default: ""
  with:
    description: Packages to override or add, separated by spaces.
    default: ""
  stacks:
    description: Stacks of your trainmatrix.toml or suite.toml, separated by spaces. Empty means all.
    default: ""
  versions:
    description: One stack for each version of a package, such as `torch=2.15.0,latest`.
    default: ""
  image:
    description: An image of yours to run in, as it is.
    default: ""
  python:
    description: An interpreter on the runner, as it is; or the version that environments are made with.
    default: ""
  requirements:
    description: A freeze file in your checkout, in place of the locks.
    default: ""
  args:
    description: More options of `trainmatrix run`, split as a shell would and never run by one.
    default: ""
  artifact:
    description: >-
      The name under which the report is uploaded. In a matrix of jobs, the default gets the job's name and index after
      it. Empty uploads nothing.
    default: trainmatrix

outputs:
  report:
    description: The folder that holds junit.xml, results.json, report.html and summary.md.
    value: ${{ steps.run.outputs.report }}
  artifact:
    description: The name under which the report was uploaded.
    value: ${{ steps.artifact.outputs.name }}

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v10.0.1
      with:
        enable-cache: false
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/../install/install.sh"
    - id: artifact
      shell: bash
      env:
        NAME: ${{ inputs.artifact }}
        LEG: ${{ strategy.job-index }}
        LEGS: ${{ strategy.job-total }}
      run: |
        if [ "$NAME" = trainmatrix ] && [ "${LEGS:-1}" -gt 1 ]; then
          NAME=$NAME-$GITHUB_JOB-$LEG
        fi
        echo "name=$NAME" >>"$GITHUB_OUTPUT"
    - id: run
      shell: bash
      env:
        TRAINMATRIX_PATTERNS: ${{ inputs.pattern }}
        TRAINMATRIX_SUITES: ${{ inputs.suites }}
        TRAINMATRIX_WITH: ${{ inputs.with }}
        TRAINMATRIX_STACKS: ${{ inputs.stacks }}
        TRAINMATRIX_VERSIONS: ${{ inputs.versions }}
        TRAINMATRIX_IMAGE: ${{ inputs.image }}
        TRAINMATRIX_PYTHON: ${{ inputs.python }}
        TRAINMATRIX_REQUIREMENTS: ${{ inputs.requirements }}
        ARGS: ${{ inputs.args }}
      # exec, because cancelling a job signals only the step's own process.
      run: |
        results=$(mktemp -d "$RUNNER_TEMP/results.XXXXXX")
        echo "report=$results/latest" >>"$GITHUB_OUTPUT"
        words=$(printf %s "$ARGS" | xargs -r printf '%s\n')
        arguments=()
        [ -z "$words" ] || mapfile -t arguments <<<"$words"
        exec trainmatrix run "${arguments[@]}" --results "$results"
    - id: summary
      if: always() && steps.run.outputs.report != ''
      shell: bash
      env:
        REPORT: ${{ steps.run.outputs.report }}
      run: |
        [ ! -e "$REPORT/summary.md" ] || cat "$REPORT/summary.md" >>"$GITHUB_STEP_SUMMARY"
        trainmatrix clean --containers
    - if: always() && steps.run.outputs.report != '' && inputs.artifact != ''
      uses: actions/upload-artifact@v7.0.1
      with:
        name: ${{ steps.artifact.outputs.name }}
        path: ${{ steps.run.outputs.report }}/
        # Two legs of a matrix that were given one name get an error, rather than lose a report.
        overwrite: ${{ github.run_attempt != '1' || strategy.job-total <= 1 }}
