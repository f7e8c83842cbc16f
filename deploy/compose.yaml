# A GCS and three raylets, over TLS. The raylets take the pin, as the GCS prints it when it first starts.
#   export MUSTER_TOKEN=$(openssl rand -hex 32)
#   docker compose up -d gcs
#   export MUSTER_PIN=$(docker compose logs gcs | grep -om1 'sha256:[0-9a-f]*')
#   docker compose up -d --scale raylet=3
#   docker compose exec gcs muster run -- hostname
# From the host the port is TLS too, so `muster` there needs the same two variables.
services:
  gcs:
    image: muster:0.2.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [gcs, --listen, "0.0.0.0:7379"]
    environment:
      MUSTER_TOKEN: ${MUSTER_TOKEN:?set it to a long random secret}
    ports:
      - 127.0.0.1:7379:7379
    volumes:
      - gcs:/var/lib/muster
    healthcheck:
      test: [CMD, muster, status]
      interval: 10s
    restart: unless-stopped

  raylet:
    image: muster:0.2.0
    command: [raylet, --gcs, "gcs:7379", --cpus, "1", --memory, 1GiB]
    environment:
      MUSTER_TOKEN: ${MUSTER_TOKEN:?set it to a long random secret}
      MUSTER_PIN: ${MUSTER_PIN:-}
    depends_on: [gcs]
    restart: unless-stopped

volumes:
  gcs:
