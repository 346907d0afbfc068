ARG PYTHON_IMAGE=python:3.11-slim

# The dependencies are installed from lists, ahead of normlab itself, so that a change to the code rebuilds one layer.
FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist .
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['postgres'], *extras['s3'], *extras['onnx'], *extras['pretrained'], \
sep='\n')" > /worker.txt \
    && grep -vE '^(torch|numba|cuda-|onnx|timm|huggingface|uv>)' /worker.txt > /api.txt


FROM ${PYTHON_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/etc/normlab/constraints.txt PYTHONUNBUFFERED=1 NORMLAB_DATA_DIR=/data
COPY constraints.txt /etc/normlab/
RUN useradd --uid 1000 --create-home normlab \
    && install --directory --mode 700 --owner normlab --group normlab /data /files
ENTRYPOINT ["normlab"]


FROM base AS api
COPY --from=wheel /api.txt /etc/normlab/requirements.txt
RUN pip install --requirement /etc/normlab/requirements.txt
COPY --from=wheel /dist /dist
RUN pip install --no-deps /dist/*.whl
USER normlab
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0", "--workers", "0"]


FROM base AS worker
# Without libgomp, Numba falls back to threads that are half as fast.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists
# Empty: PyTorch's default build, with CUDA 13.
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX" --no-deps} torch torchvision
COPY --from=wheel /worker.txt /etc/normlab/requirements.txt
RUN pip install --requirement /etc/normlab/requirements.txt
COPY --from=wheel /dist /dist
RUN pip install --no-deps /dist/*.whl
USER normlab
CMD ["worker"]
