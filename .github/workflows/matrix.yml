name: matrix

# Never pull_request: these runners are self-hosted, and a fork's code must not reach them.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      pattern:
        description: Cells to run, such as `deepspeed */*/bf16`. Empty means all.
        default: ""
      with:
        description: Packages to override, such as `torch==2.15.0 deepspeed==0.19.0`
        default: ""
      stacks:
        description: Stacks of trainmatrix.toml, such as `prod next`. Empty means all.
        default: ""
      versions:
        description: One stack for each version, such as `torch=2.15.0,latest`
        default: ""
      image:
        description: An image of yours to run in, as it is
        default: ""
      requirements:
        description: A freeze file in this repository, in place of the locks
        default: ""
      shards:
        description: How many runners share the cells
        type: number
        default: 2

permissions:
  contents: read

concurrency:
  group: matrix-${{ github.ref }}-${{ github.event_name == 'schedule' || github.run_id }}

defaults:
  run:
    shell: bash

# Inputs reach commands only as variables, which trainmatrix reads and splits by itself.
env:
  TRAINMATRIX_PATTERNS: ${{ inputs.pattern }}
  TRAINMATRIX_WITH: ${{ inputs.with }}
  TRAINMATRIX_STACKS: ${{ inputs.stacks }}
  TRAINMATRIX_VERSIONS: ${{ inputs.versions }}
  TRAINMATRIX_IMAGE: ${{ inputs.image }}
  TRAINMATRIX_REQUIREMENTS: ${{ inputs.requirements }}

jobs:
  plan:
    # A copy of this repository that has no GPU runners would otherwise queue a job every night.
    if: github.event_name != 'schedule' || vars.TRAINMATRIX_NIGHTLY == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      shards: ${{ steps.plan.outputs.shards }}
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - id: plan
        name: Plan the shards
        env:
          WANTED: ${{ inputs.shards || vars.TRAINMATRIX_SHARDS || 2 }}
        run: |
          if ! [[ $WANTED =~ ^[1-9][0-9]{0,2}$ ]] || ((WANTED > 256)); then
            echo "::error::shards must be a whole number from 1 to 256"
            exit 2
          fi
          trainmatrix plan --json >"$RUNNER_TEMP/plan.json"
          jq -r --argjson wanted "$WANTED" '
            [.cells[] | select(.outcome != "unsupported")] | ([([length, $wanted] | min), 1] | max) as $count
            | "shards=\([range(1; $count + 1) | "\(.)/\($count)"] | tojson)"
          ' "$RUNNER_TEMP/plan.json" >>"$GITHUB_OUTPUT"

  shard:
    needs: plan
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.plan.outputs.shards) }}
    env:
      TRAINMATRIX_ACCELERATOR: cuda
      TRAINMATRIX_RUNTIME: docker
      TRAINMATRIX_BASE_IMAGE: ${{ vars.TRAINMATRIX_BASE_IMAGE }}
      TRAINMATRIX_CUDA: ${{ vars.TRAINMATRIX_CUDA }}
      TRAINMATRIX_PADDLE_INDEX: ${{ vars.TRAINMATRIX_PADDLE_INDEX }}
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - id: shard
        name: Run the shard
        env:
          SHARD: ${{ matrix.shard }}
        # A shard that goes wrong fails its job, so that "Re-run failed jobs" repeats it.
        run: |
          command=(trainmatrix run --shard "$SHARD" --results "$RUNNER_TEMP/results")
          trainmatrix plan --shard "$SHARD" --json >"$RUNNER_TEMP/plan.json"
          if grep -q '"runs": *true' "$RUNNER_TEMP/plan.json"; then
            # exec, because cancelling a job signals only the step's own process.
            exec "${command[@]}"
          fi
          # This runner skips every cell of the shard. The run records why and exits 3, and the merge job judges that.
          "${command[@]}" || { [ $? = 3 ] && [ -e "$RUNNER_TEMP/results/latest/results.json" ]; }
      - if: always()
        uses: actions/upload-artifact@v7.0.1
        with:
          name: shard-${{ strategy.job-index }}
          path: ${{ runner.temp }}/results/latest/
          if-no-files-found: error
          overwrite: true
      - name: Remove orphaned containers, and images that no run has used lately
        if: always()
        run: trainmatrix clean

  merge:
    needs: [plan, shard]
    if: always() && needs.plan.result != 'skipped'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v8.0.1
        with:
          pattern: shard-*
          path: ${{ runner.temp }}/shards
      - id: merge
        name: Merge the shards
        # Each shard records how many there are, so a missing one fails this step and its cells are named.
        run: exec trainmatrix merge "$RUNNER_TEMP/shards" --out "$RUNNER_TEMP/report"
      - id: summary
        name: Write the summary
        if: always()
        run: |
          if [ -e "$RUNNER_TEMP/report/summary.md" ]; then
            cat "$RUNNER_TEMP/report/summary.md"
          else
            echo "No shard left a result."
          fi >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7.0.1
        with:
          name: report
          path: ${{ runner.temp }}/report
          overwrite: true
