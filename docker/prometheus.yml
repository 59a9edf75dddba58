global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: hanmq
    authorization:
      credentials_file: /token/admin
    static_configs:
      - targets: ["broker:9993"]
