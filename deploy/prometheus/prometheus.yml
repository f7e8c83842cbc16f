# Beside this file put a token and the cluster's authority, and list every member as a target:
#   muster token create --user prometheus --role viewer | install --owner prometheus --mode 600 /dev/stdin token
#   cp ~/.muster/gcs/ca.crt .        # from a GCS's data directory
# Keep the job that matches your cluster.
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

  # Under Ray the port has no TLS unless RAY_USE_TLS is set.
  - job_name: muster-gcs-under-ray
    scrape_interval: 15s
    authorization:
      credentials_file: token
    static_configs:
      - targets: ["ray-head:6379"]
