groups:
  - name: muster
    rules:
      - alert: MusterGcsDown
        expr: up{job=~"muster-gcs.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A GCS does not answer. If it has no standby, running work goes on, but nothing new starts."

      - alert: MusterNoLeader
        expr: max by (job) (muster_is_leader) == 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "No GCS leads, so nothing is served. `muster members` says who is missing."

      - alert: MusterQuorumAtRisk
        expr: muster_members_in_touch < muster_members and muster_members_in_touch <= floor(muster_members / 2) + 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The loss of one more member would stop the cluster. `muster members` says who is missing."

      - alert: MusterMemberLags
        expr: muster_member_lag_entries > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Member {{ $labels.member }} is not keeping up. Look at its disk and network."

      - alert: MusterMemberSick
        expr: muster_member_sick == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The disk, the clock or the links of member {{ $labels.instance }} are at fault. `muster members` says which."

      - alert: MusterLeaderUnsteady
        expr: changes(muster_raft_term[15m]) > 3
        for: 0s
        labels: {severity: warning}
        annotations:
          summary: "The leader keeps changing. Look for a stalled disk, or a network that loses packets."

      - alert: MusterStoreFailing
        expr: muster_store_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The store is failing, so writes wait. `muster status` gives the cause."

      - alert: MusterNoNodes
        expr: sum without (state) (muster_nodes{state!="dead"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No node is alive. `muster nodes` says how each one died."

      - alert: MusterFleetShrank
        expr: >-
          sum without (state) (muster_nodes{state!="dead"})
          < 0.8 * sum without (state) (muster_nodes{state!="dead"} offset 30m)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the nodes have gone in half an hour. `muster nodes` says how each one died."

      - alert: MusterMassSilence
        expr: max_over_time(muster_deaths_slowed[5m]) == 1
        for: 0s
        labels: {severity: critical}
        annotations:
          summary: "Much of the fleet went silent together. Look at the network first."

      - alert: MusterNodesSilent
        expr: avg_over_time(muster_silent_nodes[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes keep failing their polls. `muster nodes` shows their report ages."

      - alert: MusterReportsStale
        expr: muster_report_age_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The GCS cannot keep up with the fleet, and places work on old reports."

      - alert: MusterPollerThrottled
        expr: muster_poll_window < 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GCS is missing its latency objective, and polls less to protect its callers."

      - alert: MusterTableNearlyFull
        expr: >-
          muster_table_entries{table!~".*(dead|finished|removed|dropped|history|events|backlog|store).*"} / muster_table_limit_entries > 0.8
          or muster_table_bytes{table!~".*(dead|finished|removed|dropped|history|events|backlog|store).*"} / muster_table_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} holds live state, and refuses new work when it is full."

      - alert: MusterRunsWaitLong
        expr: histogram_quantile(0.5, sum by (job, le) (rate(muster_run_queue_seconds_bucket[1h]))) > 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Most runs wait over an hour. `muster usage` says who has the cluster, and `muster why` what is in the way."

      - alert: MusterGpuUnhealthy
        expr: muster_gpus_unhealthy > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A GPU has a fault, and takes no work. `muster nodes` names it and the error."

      - alert: MusterGpusGrantedAndIdle
        expr: min_over_time(muster_gpus_granted_idle[1h]) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "GPUs have been held and idle for an hour. `muster nodes NAME` shows their holders."

      - alert: MusterSubscriberFellBehind
        expr: increase(muster_ray_control_messages_dropped_total[10m]) > 0
        for: 0s
        labels: {severity: warning}
        annotations:
          summary: "A Ray process stopped reading, and lost control messages."
