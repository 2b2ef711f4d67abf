# lightning.pytorch==2.6.6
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
  default_root_dir: runs/ctc-conv
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: batchwell.models.SpeechCTC
  init_args:
    encoder: conv
    hidden_size: 2
    num_layers: 1
    channels: 2
    dropout: 0.2
    learning_rate: 0.001
    weight_decay: 0.01
    schedule: cosine
    scoring: kaldi
    spec: null
data:
  class_path: batchwell.datamodules.TIMITDataModule
  init_args:
    data_dir: data/timit
    max_frames: 160
    closing_rule: ceiling
    phone_set: 39
    test_set: core
    val_speakers: null
    test_speakers: null
    include_sa: false
    num_bins: 3
    energy: true
    deltas: true
    normalize: true
    alignments: false
    pad: true
    transforms:
    - class_path: batchwell.transforms.Subsample
      init_args:
        step: 2
        field: features
        along:
        - frame_labels
        - alignment
    - class_path: batchwell.transforms.Normalize
      init_args:
        mean: 0.1
        std: 2.0
        field: features
    - class_path: batchwell.transforms.Deltas
      init_args:
        order: 1
        window: 2
        field: features
    - class_path: batchwell.transforms.WindowFeatures
      init_args:
        size: 3
        order: time
        wrap: false
        field: features
    device_transforms:
    - class_path: batchwell.transforms.ConvReshape
      init_args:
        quaternion: true
        zero_channel: last
        field: features
checkpoint_every_n_steps: 500
