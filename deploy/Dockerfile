# Build from the repository's root.
#   docker build -f deploy/Dockerfile -t muster:0.3.0 .                     Muster's programs
#   docker build -f deploy/Dockerfile -t muster-ray:0.3.0 --target ray .    Ray, with Muster's GCS in it

# Bullseye's glibc is older than that of either image that the programs are copied into.
FROM rust:1.95-bullseye AS build
WORKDIR /source
COPY . .
RUN cargo install --path cli --locked --root /out

FROM rayproject/ray:2.61.0 AS ray
COPY --from=build /out/bin/ /usr/local/bin/
RUN muster ray install

# Commands run inside the raylet's container, so add to this image whatever they need.
FROM debian:bookworm-slim AS muster
COPY --from=build /out/bin/ /usr/local/bin/
# The authorities are for rediss://.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home muster && install --directory --owner muster --mode 700 /var/lib/muster
USER 10001
ENV MUSTER_HOME=/var/lib/muster
# A command starts where it was submitted, which must not be among a daemon's files.
WORKDIR /home/muster
EXPOSE 7379
CMD ["gcs", "--listen", "0.0.0.0:7379"]
