from mnist_bp.cli.main import main

main()
