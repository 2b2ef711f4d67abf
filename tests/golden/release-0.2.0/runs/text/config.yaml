# The settings of this run, written by batchwell fit. Checksum: ada60f34
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: batchwell.models.SequenceClassifier
  init_args:
    encoder: conv
    input_slot: text
    label_slot: label
    embedding_size: 3
    hidden_size: 2
    windows:
    - 3
    - 4
    num_layers: 1
    pooling: sqrt
    dropout: 0.0
    learning_rate: 0.002
    spec: null
data:
  class_path: batchwell.datamodules.SlotDataModule
  init_args:
    slots:
      text:
        kind: text
        dim: null
        levels: 0
        shape: null
        split: words
        lowercase: true
        vocabulary: null
        min_count: 1
        max_size: null
        unknown: <unk>
      label:
        kind: category
        dim: null
        levels: 0
        shape: null
        split: null
        lowercase: false
        vocabulary: null
        min_count: 1
        max_size: null
        unknown: <unk>
    train: data/train.csv
    val: data/test.csv
    test: data/test.csv
    predict: null
    label_slots: null
    max_frames: null
    length_slot: null
    pad: false
    batch_size: 4
checkpoint_every_n_steps: 500
tensorboard: false
