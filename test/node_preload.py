"""Runs the nodes' warm-up once, in the server of `forked_nodes`, in place of in each node."""

from octattention_ros.codec.kernel_warmup import warm_up_decoder_kernels, warm_up_kernels
from octattention_ros.nodes import codec_node
from octattention_ros.nodes.decoder import DecoderNode
from octattention_ros.nodes.encoder import EncoderNode
from octattention_ros.transport.reed_solomon import warm_up_reed_solomon

warm_up_kernels()
warm_up_decoder_kernels()
warm_up_reed_solomon()
EncoderNode.warm_up_codec = DecoderNode.warm_up_codec = lambda _: None
codec_node.DIAGNOSTICS_INTERVAL_SECONDS = 0.25  # most tests wait for several statuses
