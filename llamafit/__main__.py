from llamafit.cli import main

main()
