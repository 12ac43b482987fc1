# Who earns over 50,000 dollars a year, from census records that are each protected at epsilon 1,
# and what that costs by sex and by race.
# Data: Adult, by Kohavi and Becker, from the UCI Machine Learning Repository.
datasets:
  adult:
    kind: table
    path: data/adult/train
    test_path: data/adult/test
    # The files have no header. fnlwgt is a sampling weight, and is not used.
    columns: [age, workclass, fnlwgt, education, education-num, marital-status, occupation,
              relationship, race, sex, capital-gain, capital-loss, hours-per-week, native-country,
              income]
    numbers:                      # round, public ranges
      age: [15, 90]
      education-num: [1, 16]
      capital-gain: [0, 20000]
      capital-loss: [0, 5000]
      hours-per-week: [0, 100]
    categories:                   # as listed in adult.names
      workclass: [Private, Self-emp-not-inc, Self-emp-inc, Federal-gov, Local-gov, State-gov,
        Without-pay, Never-worked]
      education: [Bachelors, Some-college, 11th, HS-grad, Prof-school, Assoc-acdm, Assoc-voc, 9th,
        7th-8th, 12th, Masters, 1st-4th, 10th, Doctorate, 5th-6th, Preschool]
      marital-status: [Married-civ-spouse, Divorced, Never-married, Separated, Widowed,
        Married-spouse-absent, Married-AF-spouse]
      occupation: [Tech-support, Craft-repair, Other-service, Sales, Exec-managerial,
        Prof-specialty, Handlers-cleaners, Machine-op-inspct, Adm-clerical, Farming-fishing,
        Transport-moving, Priv-house-serv, Protective-serv, Armed-Forces]
      relationship: [Wife, Own-child, Husband, Not-in-family, Other-relative, Unmarried]
      race: [White, Asian-Pac-Islander, Amer-Indian-Eskimo, Other, Black]
      sex: [Female, Male]
      native-country: [United-States, Cambodia, England, Puerto-Rico, Canada, Germany,
        Outlying-US(Guam-USVI-etc), India, Japan, Greece, South, China, Cuba, Iran, Honduras,
        Philippines, Italy, Poland, Jamaica, Vietnam, Mexico, Portugal, Ireland, France,
        Dominican-Republic, Laos, Ecuador, Taiwan, Haiti, Columbia, Hungary, Guatemala, Nicaragua,
        Scotland, Thailand, Yugoslavia, El-Salvador, Trinadad&Tobago, Peru, Hong,
        Holand-Netherlands]
    label: income
    classes: ["<=50K", ">50K"]
    group: [sex, race]
    population: 32500
    public: true

experiments:
  main:
    dataset: adult
    workload: classification
    privacy: {epsilon: 1, delta: 1.0e-5}
    study: who-pays
    repeats: 3
    evaluation: {records: 16281}    # the whole test file
  plain: {extends: main, privacy: none}
  clipping-only: {extends: plain, training: {keep_clipping: true}}
