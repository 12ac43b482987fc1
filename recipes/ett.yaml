# Forecasts and gap filling for one electricity transformer, in seven channels.
# Data: the ETT files of Zhou et al. (Informer, AAAI 2021), CC BY-ND 4.0.
# The data is public, so the unit may be a window, as in papers, although a reading lies in many.
# The experiment `any-day` protects each day's readings, as a private series would.
datasets:
  etth1:
    kind: series
    path: data/ETTh1.csv*
    time: date
    values: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
    frequency: 1h
    aggregate: mean
    public: true
    # The usual 12, 4 and 4 months of 30 days. The test begins a week early, for its first context.
    split: {train_end: "2017-06-26", test_start: "2017-10-17", test_end: "2018-02-21"}
  etth1-days:
    extends: etth1
    interval: 1h
    split: {train_start: "2016-07-01"}
  ettm1:
    kind: series
    path: data/ETTm1.csv*
    time: date
    values: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
    frequency: 15min
    aggregate: mean
    public: true
    split: {train_end: "2017-06-26", test_start: "2017-10-17", test_end: "2018-02-21"}

experiments:
  main:
    dataset: etth1
    workload: diffusion
    privacy: {epsilon: 8, delta: 1.0e-5}
    training: {batch_size: 256}
    evaluation: {sampled_readings: 12000}
  any-day:
    dataset: etth1-days
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
    evaluation: {sampled_readings: 12000}
  quarter-hourly:                 # kept short, since a window holds four times as many readings
    dataset: ettm1
    workload: diffusion
    privacy: {epsilon: 8, delta: 1.0e-5}
    training: {batch_size: 64}
    evaluation: {readings: 120000, sampled_readings: 6000}
