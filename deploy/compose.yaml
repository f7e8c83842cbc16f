# Three members of the GCS, of which any one may be lost, and raylets, over TLS.
#   export MUSTER_TOKEN=$(openssl rand -hex 32)
#   docker compose up -d gcs gcs-2 gcs-3
#   export MUSTER_NODE_TOKEN=$(docker compose exec -T gcs muster token create --user compose --role node)
#   export MUSTER_PIN=$(docker compose exec -T gcs muster status --json | grep -o 'sha256:[0-9a-f]*')
#   docker compose up -d --scale raylet=3
#   docker compose exec gcs muster run -- hostname
# From the host the port is TLS too, so `muster` there needs MUSTER_TOKEN and MUSTER_PIN, and a run `--cwd /home/muster`.
# All commands share one account, so those in one container can reach each other. None reaches its raylet.
x-member: &member
  image: muster:0.3.0
  command: [gcs, --listen, "0.0.0.0:7379"]
  environment:
    MUSTER_TOKEN: ${MUSTER_TOKEN:?set it to a long random secret}
    MUSTER_MEMBERS: gcs,gcs-2,gcs-3
  healthcheck:
    test: [CMD, muster, status]
    interval: 10s
  restart: unless-stopped

services:
  gcs:
    <<: *member
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports: ["127.0.0.1:7379:7379"]
    volumes: ["gcs:/var/lib/muster"]
  gcs-2:
    <<: *member
    volumes: ["gcs-2:/var/lib/muster"]
  gcs-3:
    <<: *member
    volumes: ["gcs-3:/var/lib/muster"]

  raylet:
    image: muster:0.3.0
    command: [raylet, --gcs, "gcs,gcs-2,gcs-3", --cpus, "1", --memory, 1GiB, --run-as, muster]
    # Only in order to start, watch and end commands under another account than its own.
    user: root
    cap_drop: [ALL]
    cap_add: [CHOWN, KILL, SETGID, SETUID, SYS_PTRACE]
    security_opt: ["no-new-privileges:true"]
    environment:
      MUSTER_HOME: /root/.muster
      MUSTER_TOKEN: ${MUSTER_NODE_TOKEN:-}
      MUSTER_PIN: ${MUSTER_PIN:-}
    # It reaps what a killed shim leaves behind.
    init: true
    shm_size: 512m
    restart: unless-stopped

volumes:
  gcs:
  gcs-2:
  gcs-3:
