# The one definition of the container. `./run-recipe.sh` starts these same services, with an override.
#
#   docker compose up         the recipe that RECIPE names in .env, on the GPU
#   docker compose up demo    a tiny model on the CPU
#
# Settings belong in .env (see .env.example). Never write ${NAME:-} here: it passes an empty string.
name: sparkserve

x-container: &container
  pull_policy: build  # takes seconds when nothing has changed, and never runs a stale image
  init: true
  network_mode: host
  working_dir: /project
  # The entrypoint needs these to become the calling user, and then has none.
  cap_drop: [ALL]
  cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
  security_opt: [no-new-privileges:true]
  env_file:
    - {path: .env, required: false}
  environment:
    CUTE_DSL_ARCH: ${CUTE_DSL_ARCH-sm_121a}
    HF_HOME: /cache/huggingface
    HF_HUB_CACHE: /cache/huggingface/hub
    # The host's names for those two, for messages.
    HOST_HF_HOME: &hf-home ${HF_HOME:-${XDG_CACHE_HOME:-~/.cache}/huggingface}
    HOST_HUB_CACHE: &hub-cache ${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-~/.cache}/huggingface}/hub}
    SPARKSERVE_STATE: /state
    SPARKSERVE_USER: ${SPARKSERVE_USER:-owner}
    # A bare name passes the shell's value, if it has one.
    RECIPE:
    PORT:
    BIND_ADDRESS:
    API_KEY:
    HF_TOKEN:
    MODEL_PATH:
    EXTRA_VLLM_ARGS:
    MAX_MODEL_LEN:
    GPU_MEMORY_UTILIZATION:
    MAX_NUM_SEQS:
    MAX_NUM_BATCHED_TOKENS:
    SERVED_MODEL_NAME:
    ALLOW_EMPTY_ENV:
    ALLOW_HIGH_MEMORY:
    MEMORY_CHECK:
    HOST_RESERVE_GIB:
    WARM_UP_REQUESTS:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    HF_HUB_DISABLE_XET:
    HF_HUB_DOWNLOAD_TIMEOUT:
    HF_HUB_ETAG_TIMEOUT:
  tmpfs: ["/run/sparkserve:mode=777"]
  volumes:
    # The entrypoint reads .env and recipes/ itself, so it can name the line of a mistake.
    - {type: bind, source: ., target: /project, read_only: true}
    - {type: bind, source: *hf-home, target: /cache/huggingface, bind: {create_host_path: true}}
    - {type: bind, source: *hub-cache, target: /cache/huggingface/hub, bind: {create_host_path: true}}
    - type: bind
      source: ${SPARKSERVE_STATE:-${XDG_CACHE_HOME:-~/.cache}/sparkserve-state}
      target: /state
      bind: {create_host_path: true}
    - compile-cache:/cache/compile
    - type: bind
      source: ${MODEL_PATH:-/dev/null}
      target: ${MODEL_PATH:-/run/no-model-path}
      read_only: true
      bind: {create_host_path: false}
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "3"}

x-server: &server
  stop_grace_period: 30s
  healthcheck:
    # It waits out the first boot, hence the long timeout.
    test: [CMD, python, -P, -m, sparkserve.container.health]
    interval: 10s
    timeout: 24h
    retries: 1

x-spark-image: &spark-image
  image: sparkserve-spark:compose
  build:
    context: .
    target: spark
    args: [SPARK_BASE_IMAGE, SPARK_ENGINE_IMAGE, APT_SNAPSHOT]

services:
  # A bad setting fails here, once, and `docker compose up` exits with an error.
  check:
    <<: [*container, *spark-image]
    command: [--check]
    network_mode: none

  # On a Spark, too little free memory fails here. The supervisor checks again before every boot.
  memory:
    <<: *container
    image: sparkserve-spark:compose
    pull_policy: never
    depends_on:
      check: {condition: service_completed_successfully}
    entrypoint: [python, -P, -m, sparkserve.container.memory_check]
    network_mode: none

  vllm:
    <<: [*container, *server]
    image: sparkserve-spark:compose
    pull_policy: never  # `check` has just built it
    depends_on:
      memory: {condition: service_completed_successfully}
    # The supervisor outlives a failed boot, so this brings the server back after a reboot and cannot loop.
    command: [--hold]
    restart: unless-stopped
    labels:
      sparkserve.recipe: ${RECIPE:-qwen3-4b}
    gpus: [{count: all}]  # the short form, `gpus: all`, needs Compose 2.33
    shm_size: 16g
    ulimits:
      memlock: -1
      stack: 67108864
      nofile: 1048576

  demo:
    <<: [*container, *server]
    profiles: [demo]
    image: sparkserve-demo:compose
    build:
      context: .
      target: demo
      args: [DEMO_BASE_IMAGE, DEMO_ENGINE_IMAGE]
    command: [demo]
    restart: "no"
    # `up demo` would hide a check service's output. This hook fails `up` if the entrypoint refuses and exits.
    post_start:
      - command: [sh, -c, "until [ -L /run/sparkserve/state ]; do sleep 0.1; done"]
    labels:
      sparkserve.recipe: demo
    shm_size: 1g

volumes:
  compile-cache:
    name: sparkserve-compile-cache
