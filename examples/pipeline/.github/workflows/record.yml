# Run this after a change to the model, the server's settings or vLLM. Review the recording, and commit it.
name: Record

on: workflow_dispatch

permissions:
  contents: read

jobs:
  record:
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: docker build --target base --tag recorder .
      # Files that the container writes into a mount would belong to root, so the recording is copied in and out.
      - name: Record the server under a sweep
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          mkdir -p shapes
          container=$(docker create --gpus all --shm-size 8g --env HF_TOKEN \
            --entrypoint /opt/scripts/record.sh recorder)
          trap 'docker rm --force "$container"' EXIT
          docker cp shapes "$container:/repository/"
          docker start --attach "$container"
          docker cp "$container:/repository/shapes/server.toml" shapes/
      - uses: actions/upload-artifact@v4
        with:
          name: recording
          path: shapes/server.toml
          if-no-files-found: error
