name: Release

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      NOJIT_CACHE: ${{ github.workspace }}/.nojit-cache
    outputs:
      digest: ${{ steps.build.outputs.digest }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ${{ env.NOJIT_CACHE }}
          key: nojit-${{ hashFiles('shapes/**', 'vendor/**') }}
          restore-keys: nojit-
      - run: scripts/install-builder.sh
      - id: build
        run: |
          scripts/build.sh
          echo "digest=$(cat dist/digest)" >> "$GITHUB_OUTPUT"
      - run: nojit cache prune
      - uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: dist/
          if-no-files-found: error

  # Only for main: a recording is code, and a pull request must not run it on your GPU runner.
  image:
    if: github.event_name == 'push'
    needs: build
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: bundle
          path: dist/
      - env:
          BUNDLE_DIGEST: ${{ needs.build.outputs.digest }}
        run: docker build --target server --build-arg BUNDLE_DIGEST --tag server .
      - name: Check that no Triton kernel compiles
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: docker run --rm --gpus all --shm-size 8g --env HF_TOKEN --entrypoint /opt/scripts/check.sh server
      - name: Push the image
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          echo "$REGISTRY_TOKEN" | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          docker tag server "$REGISTRY/server:$GITHUB_SHA"
          docker push "$REGISTRY/server:$GITHUB_SHA"
