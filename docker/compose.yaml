# A demo: docker compose -f docker/compose.yaml up
# The dashboard is at http://localhost:9993/, a chat at http://localhost:8000/?user=alice, and Prometheus
# at http://localhost:9090/. The admin token is made at the first start. To see it:
#   docker compose -f docker/compose.yaml exec broker cat /token/admin
name: hanmq-demo

x-hanmq: &hanmq
  build:
    context: ..
    args:
      PACKAGES: celery fastapi uvicorn
  entrypoint:
    ["sh", "-c", 'export HANMQ_TOKEN="$$(cat /token/admin)" HANMQ_TOKEN_SECRET="$$(cat /token/secret)" && exec "$$@"', "sh"]
  restart: unless-stopped

x-client: &client
  <<: *hanmq
  environment:
    HANMQ_URL: ws://broker:9993/
  volumes:
    - token:/token:ro
    - ./demo.py:/demo.py:ro
    - ../examples/live_page:/chat:ro
  healthcheck:
    disable: true
  depends_on:
    broker:
      condition: service_healthy

services:
  token:
    build: ..
    user: root
    entrypoint: ["sh", "-c"]
    command:
      - for file in /token/admin /token/secret; do
          test -s $$file || python -c "import secrets; print(secrets.token_urlsafe(32))" > $$file;
        done
    volumes:
      - token:/token

  broker:
    <<: *hanmq
    command: ["hanmq", "serve"]
    ports:
      - 127.0.0.1:9993:9993
    volumes:
      - data:/data
      - token:/token:ro
      - ./config.toml:/data/config.toml:ro
    depends_on:
      token:
        condition: service_completed_successfully

  producer:
    <<: *client
    command: ["python", "/demo.py", "produce"]

  consumer:
    <<: *client
    command: ["python", "/demo.py", "consume"]
    deploy:
      replicas: 2

  celery:
    <<: *client
    command: ["python", "/demo.py", "work"]

  chat:
    <<: *client
    command: ["uvicorn", "--app-dir=/chat", "app:app", "--host=0.0.0.0", "--port=8000"]
    environment:
      HANMQ_URL: ws://broker:9993/
      PAGES_HANMQ_URL: ws://localhost:9993/
    ports:
      - 127.0.0.1:8000:8000

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - token:/token:ro
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
    depends_on:
      broker:
        condition: service_healthy

volumes:
  data:
  token:
