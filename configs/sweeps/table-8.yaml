title: CAN, Table 8
base: cifar100-5
seeds: [0, 1, 2]
methods: [can]
settings:
  τ 5: {method.profile_steps: 5}
  τ 10: {method.profile_steps: 10}
  τ 15: {method.profile_steps: 15}
  τ 20: {method.profile_steps: 20}
  τ 25: {method.profile_steps: 25}
