# Forecasts and gap filling for London households, each protected at epsilon 3.
# Data: UK Power Networks, Low Carbon London. It is public, and treated here as a utility would
# treat its own: with a declared population and a budget.
datasets:
  london:
    kind: series
    path: data/london
    unit: LCLid
    time: Date                    # one row for each household and day
    values: [kwh]
    frequency: 1h
    aggregate: sum
    group: [Acorn_grouped, stdorToU]    # socio-economic group, and tariff
    group_path: data/households.csv
    population: 1000
    budget: {epsilon: 10, delta: 1.0e-5}

experiments:
  main:
    dataset: london
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
    study: cost-of-privacy
  non-private: {extends: main, privacy: none}    # to show what each group lost; never released
