from bf16conv.cli import main

main()
