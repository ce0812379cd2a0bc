title: CAN, Table 7
note: The paper has 41.01, 42.03 and 43.25; we have not confirmed its skew and buffer.
base: cifar100-5
seeds: [0, 1, 2]
methods: [can]
settings:
  λ 0.33: {method.gap_weight: 0.33}
  λ 0.5: {method.gap_weight: 0.5}
  λ 0.67: {method.gap_weight: 0.67}
