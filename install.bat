@echo off
rem Installs stepforge into a trainer. This only finds a Python. The rest is in modules\stepforge\installer.
setlocal EnableDelayedExpansion
set "STEPFORGE_STARTED_AS=!cmdcmdline!"
setlocal DisableDelayedExpansion
set "start=%~dp0modules\stepforge\installer\start.py"
set "status=1" & set "asks=1" & set "found="
if not exist "%start%" echo Unpack the whole ZIP file first, and start this file from the unpacked folder.
if not exist "%start%" goto finish
:next_argument
set "folder=%~1"
if "%folder%"=="--yes" set "asks="
:search
if defined folder for %%i in (. .. app backend\sd_scripts) do for %%n in (venv\Scripts .venv\Scripts conda_env env\Scripts python_embeded Scripts .) do call :try_in_folder "%%i\%%n"
shift /1
if not "%~1"=="" goto next_argument
set "candidate=py.exe"
call :try
set "candidate=python.exe"
call :try
if defined found goto run
echo stepforge needs Python 3.10 or newer, such as your trainer's own. A trainer with an older one must be set up again.
set "folder="
if defined asks set /p "folder=Drag the trainer's folder, or its conda environment's, into this window, and press Enter: "
if not defined folder goto finish
set "folder=%folder:"=%"
set "STEPFORGE_TYPED=%folder%"
if "%folder%"=="" (goto finish) else goto search
:try_in_folder
set "candidate=%folder%\%~1\python.exe"
if not exist "%candidate%" exit /b
:try
if defined found exit /b
"%candidate%" -c "import sys; sys.exit(sys.hexversion < 0x30A0000)" >nul 2>nul
if "%errorlevel%"=="0" set "found=%candidate%"
exit /b
:run
"%found%" "%start%" %*
set "status=%errorlevel%"
:finish
if not defined asks exit /b %status%
pause
rem After a drop, cmd would take what follows an ampersand in the folder's name for another command.
setlocal EnableDelayedExpansion
if defined STEPFORGE_STARTED_AS if not "!STEPFORGE_STARTED_AS:install.bat=!"=="!STEPFORGE_STARTED_AS!" exit %status%
exit /b %status%
