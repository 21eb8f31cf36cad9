# SKIMD_MODEL=... SKIMD_API_KEY=... docker compose -f deploy/container/compose.yaml up
name: skimd
services:
  skimd:
    image: skimd:0.2.0
    build:
      context: ../..
      dockerfile: deploy/container/Containerfile
    environment:
      SKIMD_MODEL: ${SKIMD_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      SKIMD_API_KEY: ${SKIMD_API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/cache
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s # More than --shutdown-timeout.
    deploy: # Remove this to serve from the CPU.
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
volumes:
  models:
