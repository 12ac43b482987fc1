# What to run. docs/params.md lists every key.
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

experiments:
  main:
    dataset: homes
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
    study: cost-of-privacy
  non-private:                    # the twin that shows what privacy cost; it is never released
    extends: main
    privacy: none
  writer:
    dataset: notes
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-6}
    # Small and from random weights, to run offline. For real text, name a pretrained model.
    model: {pretrained: none, fresh: {width: 32}, max_input_tokens: 32, max_target_tokens: 48}
    records_per_unit: 1
    training: {steps: 250, batch_size: 128, optimizer: adam, learning_rate: 0.03}
    runtime: {microbatch_size: 128}
    evaluation: {beams: 4, examples: ["oven; high; monday", "pump; faulty; sunday"]}
