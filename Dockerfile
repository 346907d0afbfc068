FROM python:3.11-slim AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist .
# What the API needs: all but the libraries that only training imports.
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['postgres'], *extras['s3'], sep='\n')" \
    | grep -vE '^(torch|numba|cuda-)' > /dist/api-requirements.txt


FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/etc/normlab-constraints.txt PYTHONUNBUFFERED=1 NORMLAB_DATA_DIR=/data
COPY constraints.txt /etc/normlab-constraints.txt
RUN useradd --uid 1000 --create-home normlab \
    && install --directory --owner normlab --group normlab /data /files
ENTRYPOINT ["normlab"]


FROM base AS api
COPY --from=wheel /dist /dist
RUN pip install --requirement /dist/api-requirements.txt && pip install --no-deps /dist/*.whl
USER normlab
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0", "--workers", "0"]


FROM base AS worker
# Without libgomp, Numba falls back to threads that are half as fast.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists
# Empty: PyTorch's default build, with CUDA.
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX" --no-deps} torch
COPY --from=wheel /dist /dist
RUN pip install "$(ls /dist/*.whl)[postgres,s3,onnx]"
USER normlab
CMD ["worker"]
