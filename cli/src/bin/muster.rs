fn main() -> std::process::ExitCode {
    muster::start(muster::commands::main)
}
