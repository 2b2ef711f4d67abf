# The settings of this run, written by batchwell fit. Checksum: 714eacd6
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
  class_path: batchwell.models.SpeechCTC
  init_args:
    encoder: real_twin
    hidden_size: 4
    num_layers: 1
    channels: 4
    dropout: 0.2
    learning_rate: 0.001
    encoder_learning_rate: null
    weight_decay: 0.01
    schedule: cosine
    scoring: kaldi
    decoder: null
    spec: null
data:
  class_path: batchwell.datamodules.SpeechDataModule
  init_args:
    train: data/words.jsonl
    val: data/words.jsonl
    test: data/words.jsonl
    predict: null
    audio_dir: null
    units: characters
    phones: null
    text_normalization: basic
    min_seconds: null
    max_seconds: null
    speed_perturbation: null
    max_frames: 110
    closing_rule: ceiling
    features: fbank
    sample_rate: 16000
    num_bins: 3
    energy: true
    deltas: true
    normalize: true
    pad: true
    device_transforms:
    - class_path: batchwell.transforms.ConvReshape
      init_args:
        quaternion: true
        zero_channel: last
        field: features
checkpoint_every_n_steps: 500
tensorboard: false
