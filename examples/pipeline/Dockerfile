ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# Kernels are recorded in this stage, so the server has the same Triton and the same packages.
FROM ${VLLM_IMAGE} AS base
COPY vendor/ /opt/wheels/nojit/
RUN python3 -m pip install --no-cache-dir /opt/wheels/nojit/nojit-*.whl
COPY scripts/ /opt/scripts/
WORKDIR /repository

FROM base AS server
COPY dist/*.whl /opt/wheels/bundle/
# With no index, pip fails here if the bundle needs another Triton than the image has.
RUN python3 -m pip install --no-cache-dir --no-index /opt/wheels/bundle/*.whl
ARG BUNDLE_DIGEST
ENV BUNDLE_DIGEST=${BUNDLE_DIGEST}
RUN test -n "$BUNDLE_DIGEST"
EXPOSE 8000
ENTRYPOINT ["/opt/scripts/serve.sh"]
