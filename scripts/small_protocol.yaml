# The accuracy experiments of docs/results.md, for scripts/experiments.py.
methods: # a config, and settings on top of it
  ismt_plus: [small/ismt_plus.yaml, {}]
  ismt_plus_twin: [small/supervised.yaml, {}]
  plus_without_memory: [small/ismt_plus.yaml, {ISMT.FUSION: latest, INPUT.VARY_TEACHER_VIEW: false}]
  plus_one_head: [small/ismt_plus.yaml, {ISMT.HEADS: [FCROIHeads]}]
  mean_teacher: [small/mean_teacher.yaml, {}]
  mean_teacher_twin: [small/mean_teacher.yaml, {ISMT.SUPERVISED_TWIN: true}]
  mean_teacher_adamw: # as Unbiased Teacher's own code can be run
    - small/mean_teacher.yaml
    - {SOLVER.OPTIMIZER: AdamW, SOLVER.BASE_LR: 0.0004, SOLVER.BACKBONE_LR_FACTOR: 0.25, SOLVER.WARMUP_ITERS: 100,
       MODEL.FPN.CALIBRATE: false}
  stac: [small/stac.yaml, {}]
  ismt: [small/ismt.yaml, {}]
  ismt_twin: [small/ismt.yaml, {ISMT.SUPERVISED_TWIN: true}]
  without_ist: [small/ismt.yaml, {ISMT.HEADS: [FCROIHeads]}]
  without_mt: [small/ismt.yaml, {ISMT.EMA_DECAY: 0}]
  without_plf: [small/ismt.yaml, {ISMT.FUSION: latest}]
data:
  homeobjects_2pct:
    <<: &homeobjects {train: homeobjects/train.json, test: homeobjects/test.json}
    percent: 2
    folds: [1, 2, 3]
    methods: [ismt_plus, ismt_plus_twin, mean_teacher, mean_teacher_twin]
  homeobjects_10pct:
    <<: *homeobjects
    percent: 10
    folds: [1]
    methods: [ismt_plus, ismt_plus_twin, mean_teacher_adamw]
  homeobjects_50pct: {<<: *homeobjects, percent: 50, folds: [1], methods: [ismt_plus, ismt_plus_twin]}
  bloodcells_1pct:
    train: bloodcells/train.json
    test: bloodcells/test.json
    percent: 1
    folds: [1]
    methods: [ismt_plus, ismt_plus_twin]
  homeobjects_2pct_and_foreign_images:
    <<: *homeobjects
    unlabeled: bloodcells/train.json
    percent: 2
    folds: [1]
    methods: [ismt_plus]
  homeobjects_2pct_ablations:
    <<: *homeobjects
    percent: 2
    folds: [1]
    methods: [plus_without_memory, plus_one_head, stac, ismt, ismt_twin, without_ist, without_mt, without_plf]
