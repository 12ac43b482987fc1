# What to run. docs/reference/params.md lists every key.
datasets:
  homes:                          # simulated meters; put your own files in data/ and name them here
    kind: series
    path: data/homes.csv.gz       # a file, a folder or a glob
    unit: meter_id                # the column that names who is protected
    time: timestamp
    values: [kwh]
    group: group
    frequency: 1h                 # readings are resampled to this
    aggregate: sum                # sum for energy, mean for power or temperature
    population: 500               # a round, public figure for the number of units
    budget: {epsilon: 10, delta: 1.0e-5}    # for all runs on these homes together
  notes:                          # simulated notes by meter readers
    kind: text
    path: data/notes.csv.gz
    unit: author
    input: facts
    target: note                  # the text that the model learns to write
    population: 3000
    budget: {epsilon: 25, delta: 1.0e-5}
  urgency:                        # the same notes, so the same budget
    kind: text
    path: data/notes.csv.gz
    public_path: data/public-notes.csv.gz    # other people's, which anyone may see
    unit: author
    input: note
    label: urgency
    classes: [low, high]
    population: 3000
    budget: {epsilon: 25, delta: 1.0e-5}
  digits:                         # scikit-learn's, with the digit 8 made rare
    kind: images
    path: data/digits.npz
    shape: [8, 8]
    classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    keep: {8: 0.3}
    public: true

experiments:
  main:
    dataset: homes
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
    study: cost-of-privacy
    evaluation: {readings: 120000, sampled_readings: 6000}    # fewer than usual, to finish sooner
    predict: {options: {samples: 19}}       # each run forecasts the next day, into out/predict/
  non-private:                    # the twin that shows what privacy cost; it is never released
    extends: main
    privacy: none
  writer:
    dataset: notes
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-6}
    # Small and from random weights, to run offline. For real text, name a pretrained model.
    model:
      pretrained: none
      fresh: {width: 32, depth: 1}
      max_input_tokens: 32
      max_target_tokens: 48
    records_per_unit: 1
    training: {steps: 160, batch_size: 128, optimizer: adam, learning_rate: 0.03}
    runtime: {microbatch_size: 128}
    evaluation: {inputs: 60, beams: 4, examples: ["oven; high; monday", "pump; faulty; sunday"]}
  sorter:                         # each author is a client, and DP-LAC finds the clipping threshold
    dataset: urgency
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-6}
    model: {pretrained: none, fresh: {width: 16, depth: 1}, max_input_tokens: 48, pooling: mean}
    federated: {}
    training: {steps: 60, batch_size: 100, learning_rate: 0.03}
    runtime: {microbatch_size: 256}
  digits:                         # three arms show what each digit loses to clipping and to noise
    dataset: digits
    workload: classification
    privacy: {epsilon: 3, delta: 1.0e-5}
    study: who-pays
    model: {name: scattering}
    training: {steps: 60}
    logit_adjustment: 2           # favours rare classes; a change here trains nothing
    evaluation: {robustness: {records: 50, steps: 10}}
    require:                      # or else the release is withheld, and the pipeline fails
      accuracy: 0.7
      classes_never_right: 0
  digits-plain: {extends: digits, privacy: none}
  digits-clipped: {extends: digits-plain, training: {keep_clipping: true}}
