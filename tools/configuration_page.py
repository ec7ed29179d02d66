"""Prints docs/configuration.md from the options themselves."""

from __future__ import annotations

from collections.abc import Iterable

from oslo_config import cfg

from nova_saferaces import conf

INTRODUCTION = """\
# Configuration

<!-- Generated: python tools/configuration_page.py > docs/configuration.md -->

Two settings turn the plugin on; see [Deploying](deploying.md).

```ini
[DEFAULT]
config_source = saferaces

[saferaces]
driver = saferaces
```

The options below go in `[saferaces]` and are read when a service starts. A bad
value stops the API, conductor and scheduler with a message that names it.
`oslo-config-generator --namespace nova_saferaces` prints a sample.
"""


def table(options: Iterable[cfg.Opt]) -> str:
    rows = ['| Option | Default | Meaning |', '| --- | --- | --- |']
    for option in options:
        choices = getattr(option.type, 'choices', None) or {}
        meaning = ' '.join(
            [option.help, *(f'`{c}`: {text}' for c, text in choices.items())]
        )
        default = str(option.default).lower()
        rows.append(f'| `{option.name}` | `{default}` | {meaning} |')
    return '\n'.join(rows)


if __name__ == '__main__':
    switches = [s for each in conf.SWITCHES.values() for s in each]
    print(INTRODUCTION)
    print(f'## Protections\n\n{table(switches)}\n')
    print(f'## Settings\n\n{table(conf.SETTINGS)}')
