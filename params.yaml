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

experiments:
  main:
    dataset: homes
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
    study: cost-of-privacy
  non-private:                    # the twin that shows what privacy cost; it is never released
    extends: main
    privacy: none
