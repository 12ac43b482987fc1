# DP-LAC against the other rules for the clip norm, on a task that the clients have to teach:
# 1,000 clients with three sentences each train a head on MiniLM to tell forty predicates apart.
# Each rule has the local rate that suited it best on a validation part of the training split.
# Data: DART, of Nan et al. (2021), MIT licence; its E2E and WebNLG parts keep their own.
datasets:
  dart40:
    kind: text
    path: data/dart40
    public_records: 64            # for DP-LAC's loss, and for the baseline that needs no client
    input: text
    label: predicate
    classes: [
      alternative_name, architect, area_code, area_total, award, capital, club, country, creator,
      customer rating, date, directed_by, dish_variation, elevation, ethnic_group, food, full_name,
      ground, incumbent, ingredient, is_part_of, language, largest_city, leader, leader_name,
      leader_title, location, main_ingredients, media_type, nationality, original_air_date,
      population_density, position, pricerange, publisher, region, runway_length, runway_name,
      season, year]
    public: true

experiments:
  main:
    dataset: dart40
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-5}
    study: rules
    repeats: 8
    paired: true
    model: {pretrained: sentence-transformers/all-MiniLM-L6-v2, pooling: mean, lora: none}
    federated: {clients: 1000, local_learning_rate: 100}
    training:
      steps: 50
      batch_size: 200
      optimizer: sgd
      threshold: {rule: dp_lac, noise_limit: none}    # the paper's vote
    evaluation: {attack_records: 0, fairness: {gradient_units: 0}}
  dp-clac: {extends: main, training: {threshold: dp_clac}}
  dp-lac-from-8: {extends: main, training: {clip_norm: 8}}
  non-private: {extends: main, privacy: none, repeats: 1, federated: {local_learning_rate: 1000}}

  # The paper's comparison, in which the other rules pay for finding their clip norm.
  automatic-search:
    extends: main
    training: {threshold: automatic}
    search: {training.clip_norm: [4, 8, 16, 32, 64]}
  # The dynamic rule varies most. Its seed is not that of the runs that showed how much.
  dynamic-search: {extends: automatic-search, seed: 1, repeats: 20, training: {threshold: dynamic}}
  dp-lac-20: {extends: main, seed: 1, repeats: 20}
  fixed-search:
    extends: automatic-search
    federated: {local_learning_rate: 300}
    training: {threshold: fixed}
  quantile-search:
    extends: automatic-search
    federated: {local_learning_rate: 30}
    training: {threshold: quantile}

  # What a wrong clip norm costs. On validation, 32 was the best, and 8 at a third of the budget.
  fixed-8:
    extends: main
    study: fixed
    federated: {local_learning_rate: 300}
    training: {clip_norm: 8, threshold: fixed}
  fixed-2: {extends: fixed-8, repeats: 3, training: {clip_norm: 2}}
  fixed-32: {extends: fixed-8, training: {clip_norm: 32}}
  fixed-128: {extends: fixed-8, training: {clip_norm: 128}}
  fixed-third: {extends: fixed-8, privacy: {epsilon: 1.333}}

  # The paper's start of 8 is about the best clip norm on SST-2, and four times the best on MNLI.
  # These starts stand in the same way to the best here, and only the rule differs from `fixed`.
  dp-lac-from-32: {extends: fixed-32, study: start, training: {threshold: dp_lac}}
  dp-lac-from-128: {extends: fixed-128, study: start, training: {threshold: dp_lac}}

  # The local rate that is best without privacy, with the paper's vote and with dplib's.
  fast: {extends: main, study: vote, federated: {local_learning_rate: 1000}}
  fast-limited: {extends: fast, training: {threshold: {noise_limit: 3}}}

# The paper's mean lead of 6.6, and then its differences on SST-2. The last claim is our own.
claims:
  beats-fixed: {arm: main, control: fixed-search, metric: accuracy, change: 0.066}
  beats-quantile: {arm: main, control: quantile-search, metric: accuracy, change: 0.066}
  beats-dynamic: {arm: dp-lac-20, control: dynamic-search, metric: accuracy, change: 0.066}
  beats-automatic: {arm: main, control: automatic-search, metric: accuracy, change: 0.066}
  beats-a-third: {arm: main, control: fixed-third, metric: accuracy, change: 0.113}
  beats-8: {arm: main, control: fixed-8, metric: accuracy, change: 0.142}
  beats-8-from-8: {arm: dp-lac-from-8, control: fixed-8, metric: accuracy, change: 0.205}
  from-the-best: {arm: dp-lac-from-32, control: fixed-32, metric: accuracy, change: 0.205}
  from-too-high: {arm: dp-lac-from-128, control: fixed-128, metric: accuracy, change: 0.129}    # MNLI
  trails-the-best: {arm: main, control: fixed-32, metric: accuracy, change: -0.087}
  dp-clac-trails: {arm: dp-clac, control: main, metric: accuracy, change: -0.044}
  limit-helps: {arm: fast-limited, control: fast, metric: accuracy, change: 0.2}
