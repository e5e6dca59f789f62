"""A real `serve run` on the CUDA back end, with a GPU that only Ray believes in."""

from tests import tiny
from tests.client import eventually, whole
from tests.cuda.stand_ins import without_a_gpu
from tests.generate import generate, request
from tests.servers import serve_run
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.text.tokenizer import Tokenizer


@without_a_gpu
def test_it_serves_and_reports_the_kernels_that_failed(tmp_path, make_engine):
    """The interpreter's bfloat16 is wrong, so here the check has real faults to find."""
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    folder = tiny.save_model(tmp_path, max_position_embeddings=64, **sizes)
    with serve_run(
        variables={"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"},
        model={"id": str(folder)},
        engine={"device": "cuda", "max_step_tokens": 4},
    ) as server:
        server.wait_for_log("Ready: ")
        (expected,) = generate(make_engine(folder), [request(0, [5, 6, 7], 3)])
        reply = server.complete([5, 6, 7], max_tokens=3, temperature=0).json
        assert whole(reply) == [
            (Tokenizer(load_tokenizer(folder), 317).pretrained.decode(expected.tokens), "length")
        ]
        assert "KERNEL CHECK FAILED: prompt_attention (triton)" in server.log
        gauge = (
            f'tokenlift_kernel_fallbacks{{model="{folder}"}} {server.log.count("CHECK FAILED")}.0'
        )
        eventually(lambda: gauge in server.call("/metrics").text)
        (application,) = server.dashboard("/api/serve/applications/")["applications"].values()
        config = application["deployments"]["Decoder"]["deployment_config"]
        assert config["ray_actor_options"]["num_gpus"] == 1
