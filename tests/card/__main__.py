"""Run Python on the stand-in card: python -m tests.card [--mode dry] [--mib 3900] -- ARGUMENTS_OF_PYTHON"""

import argparse
import os
import sys

from tests.card.launch import MODES, environment, why_not

parser = argparse.ArgumentParser("python -m tests.card", description=__doc__)
parser.add_argument("--mode", choices=MODES, default="values")
parser.add_argument("--mib", type=int, default=12288, help="the card's total memory")
parser.add_argument("--capability", type=int, default=86, help="75 for a card without bf16")
parser.add_argument("--or-skip", action="store_true", help="succeed, with the reason, where the stand-in cannot run")
parser.add_argument("arguments", nargs="+", help="for Python, after --")
args = parser.parse_args()
if reason := why_not():
    print(f"{'Skipped: the' if args.or_skip else 'The'} stand-in card {reason}.", file=sys.stderr)
    sys.exit(0 if args.or_skip else 2)
own = environment(args.mode, args.mib, args.capability)
os.execve(sys.executable, [sys.executable, *args.arguments], os.environ | own)
