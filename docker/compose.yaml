# BUNDLE=/path/to/bundle docker compose -f docker/compose.yaml up --build
name: calibrant

x-role: &role
  build:
    context: ..
    dockerfile: docker/cpu.Dockerfile
  restart: on-failure
  stop_grace_period: 45s
  depends_on:
    - kafka
  volumes:
    - ./calibrant.toml:/config/calibrant.toml:ro
    - ${BUNDLE:?Set BUNDLE to the absolute path of a bundle}:/bundle:ro
    - data:/data

services:
  kafka:
    # A lone broker of 4.3 or 4.4 can leave a transaction hanging when it restarts: see docs/operating.md.
    image: apache/kafka:4.2.0
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka-4.2:/var/lib/kafka/data
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  scorer:
    <<: *role
    command: [run, /config/calibrant.toml, --role, scorer]
  sink:
    <<: *role
    command: [run, /config/calibrant.toml, --role, sink]
  monitor:
    <<: *role
    command: [run, /config/calibrant.toml, --role, monitor]
    ports:
      - 127.0.0.1:9312:9312

volumes:
  data:
  kafka-4.2: # named for its version, as Kafka may not open a folder that a later one has written
