"""Tiny transformers detectors with random weights, saved to a folder as the hub would have them."""

import torch
import transformers as hf

LABELS = {"id2label": {0: "square", 1: "dog", 2: "disc"}, "label2id": {"square": 0, "dog": 1, "disc": 2}}
SQUARE = {"size": {"height": 64, "width": 64}, "do_pad": False}


def _detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], layer_type="basic", out_features=["stage3"]
    )
    layers = {
        f"{part}_{key}": value
        for part in ("encoder", "decoder")
        for key, value in {"layers": 2, "ffn_dim": 32, "attention_heads": 2}.items()
    }
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=8, **layers, **LABELS)
    return hf.DetrForObjectDetection(config), hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 106})


def _dfine():
    backbone = hf.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 16, 16, 32],
        stage_mid_channels=[8, 8, 8, 8],
        stage_out_channels=[16, 16, 32, 32],
        hidden_sizes=[16, 16, 32, 32],
        stage_num_blocks=[1, 1, 1, 1],
        stage_numb_of_layers=[1, 1, 1, 1],
        out_indices=[2, 3, 4],
    )
    config = hf.DFineConfig(
        backbone_config=backbone,
        encoder_in_channels=[16, 32, 32],
        encoder_hidden_dim=32,
        encoder_ffn_dim=32,
        encoder_attention_heads=2,
        d_model=32,
        decoder_in_channels=[32, 32, 32],
        decoder_ffn_dim=32,
        decoder_layers=2,
        decoder_attention_heads=2,
        num_queries=8,
        num_denoising=6,
        depth_mult=0.34,
        tie_word_embeddings=False,
        **LABELS,
    )
    network = hf.DFineForObjectDetection(config)
    network.config.tie_word_embeddings = True  # as published, though each layer's head is its own
    return network, hf.RTDetrImageProcessor(**SQUARE)


def _rf_detr(network_class):
    backbone = hf.RfDetrDinov2Config(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=64,
        patch_size=8,
        num_windows=2,
        out_features=["stage1", "stage2"],
    )
    config = hf.RfDetrConfig(
        backbone_config=backbone,
        d_model=32,
        decoder_ffn_dim=32,
        decoder_layers=2,
        decoder_self_attention_heads=2,
        decoder_cross_attention_heads=2,
        num_queries=8,
        group_detr=2,
        c2f_num_blocks=1,
        intermediate_size=32,
        **LABELS,
    )
    return network_class(config), hf.RfDetrImageProcessor(**SQUARE)


BUILDERS = {
    "detr": _detr,
    "dfine": _dfine,
    "rf_detr": lambda: _rf_detr(hf.RfDetrForObjectDetection),
    "rf_detr_seg": lambda: _rf_detr(hf.RfDetrForInstanceSegmentation),
}


def save(option, folder, uneven_norms=False):
    """With `uneven_norms`, as in a trained network, a norm applied twice is not the same as once."""
    torch.manual_seed(0)
    network, processor = BUILDERS[option]()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.ndim > 1 and "embed" not in name.rpartition(".")[2]:  # outputs that depend on the image
                torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
            elif parameter.ndim == 1 and uneven_norms:
                parameter += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return type(network)
