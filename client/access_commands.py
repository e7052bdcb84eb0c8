"""The commands for tokens, limits, sharing and the webhook."""

from dataclasses import replace
from typing import Annotated

import typer

from onecard.client.credentials import Credentials, default_home, find_credentials, renew_saved, save_credentials
from onecard.client.launch import server_extra
from onecard.client.options import AsJson, HomeFolder, JobId, parse_headroom
from onecard.client.output import connect, print_json, report
from onecard.client.screen import Screen

EVERYONE = "*"
UserOrCaller = Annotated[str | None, typer.Argument(help="A user. Default: you.")]

commands = typer.Typer()


@commands.command()
def login(
    url: str,
    token: Annotated[str, typer.Option(prompt=True, hide_input=True, help="Asked for when left out.")],
    as_json: AsJson = False,
) -> None:
    """Remember a server and your token for it."""
    credentials = Credentials(url.rstrip("/"), token.strip())
    user, file = connect(credentials).me(), save_credentials(credentials)
    report(user, f"Signed in to {credentials.url} as {user['name']}. The token is in {file}", as_json)


@commands.command()
def users(
    name: Annotated[str | None, typer.Argument(help="Add this user, and print their token.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="Make the new user an admin.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the users, or add one. For admins."""
    client = connect()
    if name is not None:
        user = client.add_user(name, admin=admin)
        report(user, f"The token of {user['name']}, which is shown only this once:\n{user['token']}", as_json)
    elif as_json:
        print_json(list(client.users()))
    else:
        rows = (
            (user["name"], "revoked" if user.get("revoked_at") else "admin" if user["admin"] else "member")
            for user in client.users()
        )
        Screen().table(("NAME", "ROLE"), rows)


@commands.command()
def share(
    job_id: JobId,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Users.")] = None,
    everyone: Annotated[bool, typer.Option("--everyone", help="All users, and those who are added later.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop sharing with these, or with anyone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let others read a job and build on it, or show who can."""
    client, named = connect(), {*(names or ()), *[EVERYONE] * everyone}
    readers = client.readers(job_id)
    if stop:
        readers = client.set_readers(job_id, set(readers) - named if named else ())
    elif named:
        readers = client.set_readers(job_id, named.union(readers))
    whom = "everyone" if EVERYONE in readers else ", ".join(readers) or "nobody"
    report({"readers": readers}, f"{job_id} is shared with {whom}.", as_json)


@commands.command()
def rotate(name: UserOrCaller = None, as_json: AsJson = False) -> None:
    """Replace a token, and print the new one. Only admins can replace someone else's."""
    client, credentials = connect(), find_credentials()
    caller = client.me()["name"]
    user = client.rotate(caller if name is None else name)
    report(user, f"The new token of {user['name']}, which is shown only this once:\n{user['token']}", as_json)
    if user["name"] == caller:
        renew_saved(credentials, replace(credentials, token=user["token"]))


@commands.command()
def revoke(name: Annotated[str, typer.Argument(help="A user.")], as_json: AsJson = False) -> None:
    """Shut someone out, and cancel their jobs. For admins."""
    user = connect().revoke(name)
    cancelled = f" Cancelled: {', '.join(user['cancelled'])}." if user["cancelled"] else ""
    report(user, f"{name} is shut out.{cancelled} `onecard rotate {name}` lets them in again.", as_json)


@commands.command()
def reset_admin(home: HomeFolder = None, as_json: AsJson = False) -> None:
    """Replace a lost admin token, on the server's own machine. The server may be running."""
    with server_extra():
        from onecard.client.launch.reset_admin import reset_admin_here

        file = reset_admin_here(home or default_home())
    report({"file": str(file)}, f"The admin's old token no longer works. The new one is in {file}", as_json)


@commands.command()
def limit(
    name: UserOrCaller = None,
    jobs: Annotated[int | None, typer.Option(min=0, help="Most queued, running and paused jobs.")] = None,
    disk: Annotated[
        int | None, typer.Option(parser=parse_headroom, metavar="SIZE", help="Most disk, such as 500GiB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show your limits. Admins can show and set anyone's."""
    client = connect()
    given = {key: value for key, value in {"max_jobs": jobs, "max_disk_bytes": disk}.items() if value is not None}
    user = client.me()
    if given or name not in (None, user["name"]):
        user = client.set_limits(user["name"] if name is None else name, **given)
    limits = f"{user['max_jobs']} unfinished jobs and {user['max_disk_bytes'] / 2**30:.4g} GiB of disk"
    report(user, f"{user['name']} may have {limits}.", as_json)


@commands.command()
def webhook(
    url: Annotated[str | None, typer.Argument(help="Report to this URL from now on.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Send a notice now.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Stop reporting.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show, set, test or remove the webhook. It reports ended jobs and a lost card. For admins."""
    if (url is not None) + test + remove > 1:
        raise typer.BadParameter("Give one of URL, --test and --remove.")
    client = connect()
    if url is not None:
        hook = client.set_webhook(url)
        report(hook, f"Notices go to {hook['host']}. Their secret, shown only this once:\n{hook['secret']}", as_json)
    elif test:
        delivery = client.test_webhook()
        report(delivery, f"The webhook did not take it. {delivery['error']}" if delivery["error"] else "Sent.", as_json)
        raise typer.Exit(0 if delivery["delivered"] else 1)
    elif remove:
        client.remove_webhook()
        report(None, "There is no webhook now.", as_json)
    else:
        hook = client.webhook()
        trouble = f" The last try failed. {hook['last_error']}" if hook["last_error"] else ""
        report(hook, f"Notices go to {hook['host']}, and {hook['waiting']} are waiting.{trouble}", as_json)
