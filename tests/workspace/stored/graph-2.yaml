# The one definition of the graph. To add a data set or an experiment, edit params.yaml alone.
# No stage depends on dplib's code, and `train` depends on as little as it can.
# A deployed flow sends the stages with `pool: gpu` to its GPU workers.
vars:
  - .watched.yaml

stages:
  setup:
    cmd: python -m tasks setup
    outs:
      - out/watch/setup: {cache: false}
      # DVC would stop at `restore` if release/ were missing. This has it made again.
      - release/.keep: {cache: false}

  # Only for data behind a link or outside data/, and for the code of a model of your own.
  watch:
    foreach: ${watched}
    do:
      cmd: python -m tasks watch ${item}
      always_changed: true
      outs:
        - out/watch/${item}.json: {cache: false}

  # out/.data is a link to data/. By that name, a change runs this stage before data.dvc.
  plan:
    cmd: python -m tasks plan
    deps: [params.yaml, out/watch, out/.data]
    params:
      - dplib.json: [format_version, retrain]
    outs:
      - out/plan
      - .watched.yaml: {cache: false, persist: true}

  ingest:
    foreach: ${datasets}
    do:
      cmd: python -m tasks ingest ${key}
      deps:
        - data
        - out/plan/ingest/${key}.json
      outs:
        - out/ingest/${key}

  validate:
    foreach: ${datasets}
    do:
      cmd: python -m tasks validate ${key}
      deps:
        - out/ingest/${key}/records.parquet
        - out/plan/validate/${key}.json
      outs:
        - out/validate/${key}

  fingerprint:
    cmd: python -m tasks fingerprint
    deps: [out/validate, out/plan/fingerprint.json]
    outs: [out/fingerprint]

  train:
    foreach: ${experiments}
    do:
      cmd: python -m tasks train ${key}
      meta: {pool: gpu}
      deps:
        - out/fingerprint/${key}/train.json
        - out/plan/train/${key}.json
      outs:
        - out/train/${key}

  diagnose:
    foreach: ${experiments}
    do:
      cmd: python -m tasks diagnose ${key}
      deps:
        - out/train/${key}
      outs:
        - out/diagnose/${key}/blocks.json
        - out/diagnose/${key}/gradients.json
        - out/diagnose/${key}/tails.json
        - out/diagnose/${key}/thresholds.json
      plots:
        - out/diagnose/${key}/curves.json:
            x: step
            y: loss
            title: "${key}: training loss"

  evaluate:
    foreach: ${experiments}
    do:
      cmd: python -m tasks evaluate ${key}
      meta: {pool: gpu}
      deps:
        - out/train/${key}
        - out/fingerprint/${key}
        - out/plan/evaluate/${key}.json
      outs:
        - out/evaluate/${key}/examples.json
        - out/evaluate/${key}/fairness.json
        - out/evaluate/${key}/membership.json
        - out/evaluate/${key}/robustness.json
        - out/evaluate/${key}/scores.json
      metrics:
        - out/evaluate/${key}/metrics.json

  # The last three act outside DVC, on release/ and on MLflow. Their outputs are never restored from
  # the cache, so that going back to earlier settings runs them again.
  release:
    foreach: ${experiments}
    do:
      cmd: python -m tasks release ${key}
      deps:
        - out/train/${key}
        - out/fingerprint/${key}/train.json
        - out/evaluate/${key}/metrics.json
        - out/plan/release/${key}.json
      outs:
        - out/release/${key}.json: {cache: false, persist: true}

  restore:
    cmd: python -m tasks restore
    deps: [out/release, release]

  report:
    cmd: python -m tasks report
    deps: [out/plan/params.json, out/validate, out/ingest, out/diagnose, out/evaluate, out/release]
    outs:
      - out/report/index.html: {cache: false, persist: true}
