# CPU:  docker build -t jaxserve .
# GPU:  docker build -t jaxserve --build-arg EXTRAS=video,cuda12 .    (run it with --gpus all)
FROM python:3.12-slim
ARG EXTRAS=video

# The CPU's kernels are compiled at the first start, for the CPU at hand.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE NOTICE /source/
COPY jaxserve /source/jaxserve
COPY pallas_kernels /source/pallas_kernels
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -rf /source

RUN useradd --create-home jaxserve && install -d -o jaxserve /home/jaxserve/.cache
USER jaxserve
# Models and compiled programs are kept here.
VOLUME /home/jaxserve/.cache
EXPOSE 8000
ENTRYPOINT ["jaxserve", "serve", "--host", "0.0.0.0"]
