#!/bin/sh
# Installs the coding agents that tests/agents drives, and prints the folder to put on PATH.
set -eu

AIDER=aider-chat==0.86.2
NODE_AGENTS="@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5"

folder=${XDG_CACHE_HOME:-$HOME/.cache}/foredraft/agents
wanted="$AIDER $NODE_AGENTS"
if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
  if ! command -v npm >/dev/null; then
    echo "Installing the agents needs Node.js and npm." >&2
    exit 1
  fi
  echo "Installing $wanted into $folder" >&2
  mkdir -p "$folder/bin"
  # shellcheck disable=SC2086
  npm install --no-audit --no-fund --prefix "$folder/node" $NODE_AGENTS >&2
  [ -x "$folder/aider/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder/aider"
  "$folder/aider/bin/pip" install --quiet --disable-pip-version-check "$AIDER" >&2
  for program in claude codex opencode; do
    ln -sf "../node/node_modules/.bin/$program" "$folder/bin/"
  done
  ln -sf ../aider/bin/aider "$folder/bin/"
  echo "$wanted" >"$folder/installed"
fi
echo "$folder/bin"
