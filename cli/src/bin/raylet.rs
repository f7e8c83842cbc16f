fn main() -> std::process::ExitCode {
    muster::start(muster::raylet::main)
}
