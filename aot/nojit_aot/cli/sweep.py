"""`nojit sweep`."""

import click

from nojit_aot.recording import vllm_sweep


@click.command()
@click.argument("url")
@click.option("--max-num-seqs", default=1024, show_default=True, type=click.IntRange(1), help="The server's setting.")
@click.option("--max-logprobs", default=20, show_default=True, type=click.IntRange(0), help="The server's setting.")
@click.option("--wait", default=1800, show_default=True, type=click.IntRange(0), help="Seconds to wait for the server.")
@click.option("--api-key", envvar="VLLM_API_KEY", help="The server's API key.  [default: $VLLM_API_KEY]")
def sweep(url: str, max_num_seqs: int, max_logprobs: int, wait: int, api_key: str | None) -> None:
    """Send a vLLM server requests of every size and sampling option, while it runs under `nojit record`."""
    if not url.startswith(("http://", "https://")):
        raise click.BadParameter("expected one such as http://127.0.0.1:8000", param_hint="URL")
    server = vllm_sweep.Server(url, api_key)
    server.wait(wait)
    count, refusals = vllm_sweep.sweep(server, max_num_seqs, max_logprobs)
    for reason in refusals:
        click.echo(f"Refused, and so not recorded: {reason!a}")
    click.echo(f"Sent {count} requests to {server.model!a}, with prompts of up to {server.max_length - 1} tokens.")
