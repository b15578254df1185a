"""Answer a column of a Parquet data set with Ray Data: `python examples/ray_data.py IN OUT`.

It needs `pip install jaxserve[ray]`. RAY_ADDRESS names a cluster, or else Ray starts a local one.
"""

import argparse

import ray.data

from jaxserve import BatchGenerator


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="Parquet files with a column `prompt`")
    parser.add_argument("output", help="a folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0, help="for each replica")
    args = parser.parse_args(argv)

    answered = ray.data.read_parquet(args.input).map_batches(
        BatchGenerator,
        fn_constructor_args=[args.model],
        fn_constructor_kwargs={
            "prompt_column": "prompt",
            "sampling": {"temperature": 0, "max_tokens": 128},
            "tensor_parallel_size": args.gpus or 1,
        },
        batch_format="pyarrow",
        batch_size=512,  # several times --max-num-seqs, since the engine runs dry after each batch
        compute=ray.data.ActorPoolStrategy(size=args.replicas),
        num_cpus=0 if args.gpus else 1,
        num_gpus=args.gpus,
    )
    answered.write_parquet(args.output)


if __name__ == "__main__":
    main()
