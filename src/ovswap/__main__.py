from ovswap.cli import main

main()
