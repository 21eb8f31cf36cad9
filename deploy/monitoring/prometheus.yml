global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: skimd # The alerts and the dashboard look for this name.
    static_configs:
      - targets: ["127.0.0.1:8000"] # For skimd@0, skimd@1...: ports 8100, 8101...
