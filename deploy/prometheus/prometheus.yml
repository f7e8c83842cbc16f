# Beside this file, put the cluster's token as `token`, and `ca.crt` from the GCS's data directory.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: muster-gcs
    # A mass silence can be over within a minute.
    scrape_interval: 15s
    scheme: https
    authorization:
      credentials_file: token
    tls_config:
      ca_file: ca.crt
      server_name: gcs.muster
    static_configs:
      - targets: ["head:7379"]
