@echo off
rem Removes stepforge from a trainer.
if exist "%~dp0install.bat" "%~dp0install.bat" --undo %*
echo Unpack the whole ZIP file first, and start this file from the unpacked folder.
pause
