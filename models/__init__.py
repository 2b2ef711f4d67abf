"""The reference models."""

from batchwell.models import layers, metrics
from batchwell.models.base import ReferenceModel
from batchwell.models.conv_vae import ConvVAE
from batchwell.models.decoder import Alphabet, Decoder
from batchwell.models.frame_classifier import FrameClassifier
from batchwell.models.latent import LatentModel
from batchwell.models.pretrained import PretrainedEncoder
from batchwell.models.sequence_classifier import SequenceClassifier
from batchwell.models.speech_ctc import SpeechCTC
from batchwell.models.vae import VAE
from batchwell.models.video_classifier import VideoClassifier

__all__ = [
    "VAE",
    "Alphabet",
    "ConvVAE",
    "Decoder",
    "FrameClassifier",
    "LatentModel",
    "PretrainedEncoder",
    "ReferenceModel",
    "SequenceClassifier",
    "SpeechCTC",
    "VideoClassifier",
    "layers",
    "metrics",
]
