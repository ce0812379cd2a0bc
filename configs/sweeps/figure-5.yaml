title: CAN, Figure 5
base: cifar100-5
seeds: [0, 1, 2]
figures: [final_accuracy, average_accuracy, forgetting, seconds, megabytes]
methods:
  can: {method.name: can}
  no-experts: {method.name: can, method.experts: false}
  no-budgets: {method.name: can, method.adaptive_budgets: false}
  neither: {method.name: can, method.experts: false, method.adaptive_budgets: false}
