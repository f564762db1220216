# docker build --tag octavo .
# docker run --gpus all --publish 8000:8000 --volume octavo-models:/home/octavo octavo MODEL

FROM debian:12-slim AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
COPY cmake/get-nvcc.sh /
RUN sh /get-nvcc.sh /opt/cuda
# One architecture, such as 90a, builds sooner.
ARG CUDAARCHS="80-real;86-real;89;90a-real"
COPY . /source
RUN PATH=/opt/cuda/bin:$PATH make --directory /source wheel CMAKE_FLAGS=-DOCTAVO_CUDA=ON
RUN python3 -m venv /opt/octavo \
 && /opt/octavo/bin/pip install --no-cache-dir "$(echo /source/dist/*.whl)[cuda]"

FROM debian:12-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 \
 && rm -r /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 octavo
COPY --from=build /opt/octavo /opt/octavo
ENV PATH=/opt/octavo/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER octavo
WORKDIR /home/octavo
EXPOSE 8000
ENTRYPOINT ["octavo", "serve", "--host", "0.0.0.0"]
